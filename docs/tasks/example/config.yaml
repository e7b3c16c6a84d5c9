task: curve
output: ../../../runs/curve
steps: 200
eval_every: 100
eval_first: true
log_every: 50
workers: 0

train:
  sine: {data: train.txt, batch: 16}
val:
  sine: {data: val.txt}

width: 32
optimizer: {lr: 3e-2}
