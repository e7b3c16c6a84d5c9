# A small graph encoder and a tiny T5, from scratch, learn to name the fault in a punch or a kick.
# `metaloom demo --task motion` writes this file and its data.
task: motion
output: run
steps: 400
eval_every: 200
eval_first: true
save_every: 200
log_every: 50
workers: 0

train:
  learners: {data: data/train.pkl, batch: 16}
val:
  learners: {data: data/val.pkl}

model:
  t5: data/t5
  t5_weights: false
  trunk: [16]
  branch: [16]
  encoder_dropout: 0
  bridge_dropout: 0
  experts: data/experts.pkl
  max_tokens: 24

optimizer: {lr: 5e-3, warmup: 0.05}
