# The original recipe for the large network. From its authors' ImageNet weights, it takes one epoch:
#
#   metaloom train yaml/colorization-large.yaml model.weights=data/siggraph17.pth epochs=1
extends: colorization.yaml
output: ../runs/colorization-large
epochs: 10
model: {network: large}
optimizer: {lr: 0.001}
