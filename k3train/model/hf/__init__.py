"""The layout in which Moonshot released K3: ``config.json`` and safetensors files, plain or with MXFP4 experts."""
