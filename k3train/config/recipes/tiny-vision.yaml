# tiny with a vision tower; learns to name the colour in an image.
extends: tiny
model:
  preset: tiny-vision
data:
  sources: [builtin:colours]
train:
  steps: 100
checkpoint:
  every_steps: 50
