"""Download a model, and turn a text file into its token ids. Each line of text is one document.

python prepare.py HuggingFaceTB/SmolLM2-135M sample.txt ~/smollm2
"""

import argparse
import json
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="its name on the Hugging Face hub")
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument("folder", type=Path, help="for the model and for tokens.jsonl")
    args = parser.parse_args()
    try:
        lines = [line.strip() for line in args.text.read_text("utf-8-sig").split("\n")]
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    if not any(lines) or "\0" in "".join(lines):
        parser.error(f"{args.text} has no text in UTF-8")
    snapshot_download(args.model, local_dir=args.folder, allow_patterns=["*.json", "*.safetensors"])
    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    end = json.loads((args.folder / "config.json").read_text())["eos_token_id"]
    documents = [[*tokenizer.encode(line).ids, end] for line in lines if line]
    (args.folder / "tokens.jsonl").write_text("".join(f"{json.dumps(ids)}\n" for ids in documents))
    print(f"--model {args.folder} --data {args.folder / 'tokens.jsonl'}")


if __name__ == "__main__":
    main()
