seed: 0
optimizer:
  _target_: torch.optim.SGD
  lr: 0.1
  momentum: 0.0

hydra:
  run:
    dir: outputs/rank_${oc.env:RANK}
  job:
    chdir: true
