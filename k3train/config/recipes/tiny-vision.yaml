# tiny with a vision tower; learns to name the colour in a picture.
extends: tiny
model:
  preset: tiny-vision
data:
  sources: [builtin:colours]
  seq_len: 64
train:
  steps: 100
checkpoint:
  every_steps: 50
