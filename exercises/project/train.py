"""Train a Llama on one device."""

import torch
import torch.nn.functional as F

from arguments import parse_arguments
from data import get_batch, load_documents
from model import load_model


def main() -> None:
    args = parse_arguments()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = load_model(args.model).to(device, torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    documents = load_documents(args.data)

    for step in range(1, args.steps + 1):
        tokens, labels = get_batch(documents, step, args.batch, args.seq)
        logits = model(tokens.to(device))
        loss = F.cross_entropy(logits.flatten(0, 1), labels.to(device).flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step} loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
