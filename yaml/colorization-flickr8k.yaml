# The basic network on Flickr8k, small enough for one CPU core. docs/results.md has its result.
#
#   metaloom train yaml/colorization-flickr8k.yaml
task: colorization
output: ../runs/colorization-flickr8k
epochs: 4
eval_every: 0
save_every: 1ep
log_every: 100

train:
  flickr8k: {data: ../data/flickr8k.train.yaml, batch: 16, flip: 0.5}

val:
  flickr8k: {data: ../data/flickr8k.val.yaml, size: 160, strips: 24}

model: {network: basic, space: lab, size: 64, loss: l2}
optimizer: {lr: 1e-3, warmup: 0.05, schedule: cosine}
