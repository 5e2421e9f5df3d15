"""Import and export in the Hugging Face format of Moonshot's release.

That is ``config.json`` and safetensors files, with the experts either unquantized or in MXFP4.
"""
