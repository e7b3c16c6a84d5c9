# Do the heads of visual targets learn from the patches that they can see? The model is tiny and starts from
# nothing, so that it can take many steps. docs/results.md has the commands that make the data.
output: ../../runs/mvm-context
steps: 1000
eval_every: 0
log_every: 100

train:
  msrvtt:
    data: ../../data/msrvtt.train.yaml
    frames: 1
    batch: 32
    objectives: [mvm_hog, mvm_vq]

val:
  msrvtt: {data: ../../data/msrvtt.test.yaml, captions: first, evaluate: context}

model:
  size: 96
  vision: {width: 16, depths: [1, 1, 1, 1], heads: [1, 1, 2, 4], drop_path: 0}
  text: {tokenizer: sentence-transformers/all-MiniLM-L6-v2, width: 128, fusion_layers: 1, dropout: 0}
freeze: [text]

masks: {kinds: [random], patch_rate: 0.25}
targets:
  vq: {codebook: ../../data/msrvtt-32-codes.safetensors}
loss_weights: {mvm_hog: 20}

optimizer: {lr: 3e-3, weight_decay: 0.01}
