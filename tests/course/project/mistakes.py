"""Mistakes that are planted in a milestone's solution, each with the cause that must be named."""

from typing import NamedTuple


class Mistake(NamedTuple):
    milestone: int
    name: str
    cause: str
    edits: tuple[str, ...]  # a text that is in the solution once, its replacement, and so on
    said: str = ""  # a part of the report


def planted(milestone, name, cause, *edits, said=""):
    return Mistake(milestone, name, cause, edits, said)


COUNT = "targets = (labels != IGNORED).sum()"
PLAIN_LOSS = 'F.cross_entropy(y.flatten(0, 1), labels.flatten(), reduction="sum") / targets'
MEAN_LOSS = "F.cross_entropy(y.flatten(0, 1), labels.flatten())"
SUM_GRADIENTS = "all_reduce_gradients(model.parameters(), mesh.replicas)"
SHARD = "tokens, labels = shard_batch(tokens, mesh.dp), shard_batch(labels, mesh.dp)"
TIED = "all_reduce_tied_gradients(model, mesh.embedding)"
ROW = "self.g(F.linear(x, self.weight), self.group)"
HOOK = "module.register_forward_hook(lambda norm, inputs, output: f(output, group))"
WARMUP = "warmup = min(stages - stage - 1, microbatches)"
BATCH = "for work in dist.batch_isend_irecv(operations):"
HOME = "grad_block = start_passing(grad_block, group)()"
ONE_COPY = 'and not (name == "lm_head.weight" and model.config.tie_word_embeddings)'
RESTORE = 'optimizer.load_state_dict(optimizer.state_dict() | {"state": states})'
NATIVE_CLIP = "clip_grad_norm(model, args.clip, pp)"

# fmt: off
MISTAKES = [
    planted(1, "mean of means", "mean_of_rank_means",
            PLAIN_LOSS, f"{MEAN_LOSS} / mesh.dp.size()"),
    planted(1, "sum of means", "sum_of_rank_means", PLAIN_LOSS, MEAN_LOSS),
    planted(1, "no all-reduce", "gradient_not_summed", SUM_GRADIENTS, "pass"),
    planted(1, "padding is counted", "padding_in_token_count", COUNT, "targets = labels.numel()"),
    planted(1, "averaged twice", "mean_instead_of_sum", COUNT, f"{COUNT} * mesh.dp.size()"),
    planted(1, "every rank has the whole batch", "work_repeated", SHARD, "targets *= mesh.dp.size()"),
    planted(1, "rows by local rank", "samples_left_out",
            '"sequences"))[group.rank()]', '"sequences"))[torch.cuda.current_device()]'),
    planted(1, "GPU by global rank", "unknown", '"LOCAL_RANK"', '"RANK"', said="2 nodes"),
    planted(1, "always the CPU", "gpus_not_used", "if not torch.cuda.is_available():", "if True:"),
    planted(1, "own loss is printed", "wrong_printed_loss",
            "dist.all_reduce(loss, group=mesh.replicas)", "pass"),
    planted(1, "a mean over no target", "mean_of_no_tokens",
            PLAIN_LOSS, f"{MEAN_LOSS} * (labels != IGNORED).sum() / targets"),
    planted(1, "no zero_grad", "gradients_not_cleared", "    optimizer.zero_grad()\n", ""),
    planted(1, "DDP", "calls_finished_code",
            "    documents, step =", "    nn.parallel.DistributedDataParallel(model)\n    documents, step =",
            "from torch import Tensor\n\nfrom arguments", "from torch import Tensor, nn\n\nfrom arguments"),
    planted(1, "the library", "calls_finished_code", "import os\n", "import os, mplearn\n"),

    planted(2, "no g", "output_not_summed", ROW, "F.linear(x, self.weight)", said="layers.0.self_attn"),
    planted(2, "no g after the embedding", "output_not_summed",
            "self.g(F.embedding(rows, self.weight) * is_mine[..., None], self.group)",
            "F.embedding(rows, self.weight) * is_mine[..., None]", said="embed_tokens"),
    planted(2, "no f", "input_gradient_not_summed", HOOK, "pass"),
    planted(2, "g all-reduces in backward", "extra_all_reduce",
            "        return grad, None", "        return all_reduce(grad, dist.group.WORLD), None"),
    planted(2, "an f for each linear", "all_reduce_per_branch", HOOK, "pass",
            "return F.linear(x, self.weight)",
            "return F.linear(CopyToTensorParallelRegion.apply(x, None), self.weight)"),
    planted(2, "own maximum", "local_softmax_max",
            "all_reduce(logits.detach().amax(-1, keepdim=True), group, dist.ReduceOp.MAX)",
            "logits.detach().amax(-1, keepdim=True)"),
    planted(2, "own sum", "local_softmax_sum", "(sum_exp.log()", "(partial_sums[0].log()"),
    planted(2, "padding has a loss", "ignored_tokens_in_loss", ".masked_fill(labels == IGNORED, 0)", ""),
    planted(2, "equal shards", "unknown", "rank * size + min(rank, extra)", "rank * size", said="first id"),
    planted(2, "untied", "untied_weights", "model.lm_head.weight = model.embed_tokens.weight", "pass"),
    planted(2, "the logits are gathered", "needless_all_gather", "    largest = all_reduce(",
            "    padded = F.pad(logits.detach(), (0, vocab_size // group.size() + 1 - logits.size(-1)))\n"
            "    dist.all_gather([padded.clone() for _ in range(group.size())], padded, group)\n"
            "    largest = all_reduce("),
    planted(2, "shards are all-reduced", "different_shards_summed", SUM_GRADIENTS,
            "all_reduce_gradients(model.layers.parameters(), mesh.tp)"),
    planted(2, "the flag is ignored", "holds_more_than_its_shard",
            "args = parse_arguments()\n    device = init", "args = parse_arguments()\n    args.tp = 1\n    args.batch = 4\n    device = init",
            SHARD, "targets *= mesh.dp.size()"),
    planted(2, "the whole model stays", "holds_more_than_its_shard",
            "    documents, step =", "    whole = load_model(args.model).to(device)\n    documents, step ="),

    planted(3, "tied copies", "tied_gradient_not_summed", TIED, "pass"),
    planted(3, "GPipe", "too_many_in_flight", WARMUP, "warmup = microbatches"),
    planted(3, "no warm-up", "warm_up_too_short", WARMUP, "warmup = 0"),
    planted(3, "mean of means", "mean_of_microbatch_means",
            PLAIN_LOSS, f"{MEAN_LOSS} / args.microbatches"),
    planted(3, "the newest microbatch", "unknown", "in_flight.popleft()", "in_flight.pop()", said="oldest"),
    planted(3, "blocking sends", "p2p_cycle", BATCH,
            "for work in (o.op(o.tensor, o.peer, self.group) for o in operations):"),
    planted(3, "no batch", "ordering", BATCH,
            "for work in [o.op(o.tensor, o.peer, self.group) for o in operations]:"),
    planted(3, "only the last microbatch", "accumulated_gradient_lost",
            "        y = model(x, positions)\n", "        model.zero_grad()\n        y = model(x, positions)\n"),
    planted(3, "warm-up past the end", "unknown", WARMUP, "warmup = stages - stage - 1", said="--microbatches 2"),
    planted(3, "the first stage prints", "wrong_printed_loss", "dist.all_reduce(loss, group=mesh.pp)", "pass"),

    planted(4, "norms", "replicated_gradient_not_summed", "all_reduce_norm_gradients(model, mesh.tp)", "pass"),
    planted(4, "backward slices", "unknown", "reduce_scatter(grad, SEQUENCE, ctx.group)",
            "grad.chunk(ctx.group.size(), SEQUENCE)[ctx.group.rank()]", said="Megatron's f"),
    planted(4, "SP is only TP", "work_repeated",
            "apply_sequence_parallel(model, mesh.tp)", "apply_tensor_parallel(model, mesh.tp)",
            "all_reduce_norm_gradients(model, mesh.tp)", "pass"),
    planted(4, "positions restart", "positions_restart", "y = model(x, positions)",
            "y = model(x, positions if args.cp == 1 else None)"),
    planted(4, "contiguous positions", "assumes_contiguous_shards", "y = model(x, positions)",
            "y = model(x, torch.arange(args.seq, device=x.device).chunk(args.cp)[mesh.cp.rank()])"),
    planted(4, "no ring", "sequence_shards_run_alone", "apply_context_parallel(model, mesh.cp)", "pass"),
    planted(4, "KV gradients stay away", "unknown", HOME,
            "grad_block = start_passing(grad_block, group)() if hop < n - 1 else grad_block", said="n hops"),
    planted(4, "a softmax of no keys", "softmax_of_no_keys", "out[..., rows, :] += (scores - new_lse).exp() @ v",
            "out[..., rows, :] += (scores - new_lse if hop == 0 else (scores - torch.inf).log_softmax(-1)).exp() @ v"),
    planted(4, "KV heads are repeated", "kv_heads_repeated_before_ring", "        q, kv = q.unflatten(",
            "        k, v = (x.repeat_interleave(2, 1) for x in (k, v))\n        q, kv = q.unflatten("),
    planted(4, "CP gradients", "gradient_not_summed", SUM_GRADIENTS, SUM_GRADIENTS.replace("replicas", "dp")),
    planted(4, "scores are saved", "too_much_saved_for_backward",
            "ctx.save_for_backward(q, kv, out, lse)", "ctx.save_for_backward(q, kv, out, lse, (q @ k.mT).repeat(1, 1, 1, 1, 3))",
            "(q, block, out, lse), group", "(q, block, out, lse, _), group"),

    planted(5, "ZeRO is ignored", "optimizer_state_not_sharded",
            "args = parse_arguments()\n    device = init", "args = parse_arguments()\n    args.zero = 0\n    device = init"),
    planted(5, "no all-gather", "update_not_gathered",
            "all_gather_single(self.param_buffer, self.shard.clone(), group=self.group)", "pass"),
    planted(5, "own norm", "clip_local_norm", "dist.all_reduce(squares)", "dist.all_reduce(squares, group=mesh.replicas)"),
    planted(5, "no clipping", "clip_missing", "    if args.clip:\n", "    if False:\n"),
    planted(5, "norms count twice", "clip_norm_repeats_replicas", "or mesh.tp.rank() == 0", "or True", said="TP rank"),
    planted(5, "tied counts twice", "clip_norm_repeats_replicas", ONE_COPY, "", said="tied embedding"),
    planted(5, "replicas count twice", "clip_norm_repeats_replicas", "if not is_zero:", "if False:", said="replicas"),
    planted(5, "CP ranks count twice", "clip_norm_repeats_replicas", "squares /= mesh.replicas.size()", "squares /= mesh.dp.size()"),
    planted(5, "an untied head is left out", "unknown", ONE_COPY, 'and name != "lm_head.weight"', said="exactly once"),
    planted(5, "no square root", "clip_squared_norm", "squares.sqrt()", "squares"),
    planted(5, "rows by global rank", "samples_left_out",
            '"sequences"))[group.rank()]', '"sequences"))[dist.get_rank() % group.size()]'),

    planted(6, "no moments", "optimizer_state_reset", RESTORE, "pass"),
    planted(6, "no step count", "wrong_optimizer_step_count", 'float(latest["step"])', "0.0"),
    planted(6, "one step too many", "wrong_optimizer_step_count", 'float(latest["step"])', 'latest["step"] + 1.0'),
    planted(6, "always tied", "unknown", 'if name == "lm_head.weight" and model.config.tie_word_embeddings:\n            name', 'if name == "lm_head.weight":\n            name', said="untied"),
    planted(6, "CP ranks export too", "wrong_shape", "mesh) if mesh.replicas.rank() == 0 else {}", "mesh) if mesh.dp.rank() == 0 else {}"),
    planted(6, "no weights", "checkpoint_not_loaded", 'parameter.detach().copy_(state.pop("weight"))', 'state.pop("weight")'),
    planted(6, "the data starts again", "data_position_ignored", "get_batch(documents, step,", "get_batch(documents, step - 3 * (step > 3),"),
    planted(6, "from step 1", "wrong_resume_step", 'return latest["step"]', "return 0"),
    planted(6, "every replica writes", "file_race",
            "    if mesh.replicas.rank() == 0:\n        shards", "    if True:\n        shards"),
    planted(6, "old files", "unknown", 'latest["files"]]', 'sorted(folder.glob("*/*"))]', said="resumes"),
    planted(6, "one stage is exported", "missing_parameter",
            "own_weights(model, mesh) if mesh.replicas.rank() == 0 else {}",
            "own_weights(model, mesh) if mesh.replicas.rank() == mesh.pp.rank() == 0 else {}"),
    planted(6, "joined by rows", "wrong_shape", 'getattr(parameter, "partition_dim", 0)', "0",
            'int(owners[0][f"{name}/dim"])', "-0"),

    planted(7, "torch's clipping", "clip_local_norm", NATIVE_CLIP,
            "nn.utils.clip_grad_norm_(model.parameters(), args.clip)"),
    planted(7, "one norm of two meshes", "dtensors_on_different_meshes", "by_mesh[parameter.device_mesh]", "by_mesh[0]"),
    planted(7, "untied", "untied_weights",
            "model.lm_head.weight = model.embed_tokens.weight  # the plan has sharded it twice", "pass"),
    planted(7, "each stage's norm", "clip_local_norm", "dist.all_reduce(squares, group=pp)", "pass"),
    planted(7, "the schedule averages", "mean_instead_of_sum", ", scale_grads=False", "", said="scale_grads"),
    planted(7, "FSDP averages", "mean_instead_of_sum", "loss * dp.size() / targets", "loss / targets"),
    planted(7, "tied copies", "tied_gradient_not_summed", "all_reduce_tied_gradients(model, embedding)", "pass"),
    planted(7, "no moments", "optimizer_state_reset", '"optimizer": moments,', '"optimizer": {k: v.clone() if hasattr(v, "clone") else v for k, v in moments.items()},',
            'optim_state_dict=state["optimizer"]', "optim_state_dict=get_state_dict(model, optimizer, options=BY_NAME)[1]"),
]
# fmt: on


def plant(mistake, files):
    files = {name: content.decode() for name, content in files.items()}
    for old, new in zip(mistake.edits[::2], mistake.edits[1::2]):
        (name,) = [name for name, code in files.items() if name.endswith(".py") and old in code]
        assert files[name].count(old) == 1
        files[name] = files[name].replace(old, new)
    return {name: code.encode() for name, code in files.items()}
