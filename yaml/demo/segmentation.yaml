# A small frame predictor, trained without labels on generated features of four actions.
# `metaloom demo --task segmentation` writes this file and its data.
task: segmentation
output: run
seed: 88
steps: 400
eval_every: 200
eval_first: true
save_every: 100
log_every: 50
workers: 0  # Reading a window is quicker than passing it between processes.

frames_in: rows
train:
  actions: {data: data/train, batch: 16, stride: 10}
val:
  actions: {data: data/val, tolerance: 2, pictures: 2}

model: {width: 32, layers: 1, heads: 2, window: 40, dropout: 0}
segments: {clusters: 4, radius: 20}
optimizer: {lr: 5e-3, warmup: 0.1}
