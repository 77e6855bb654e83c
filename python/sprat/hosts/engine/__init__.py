"""What the adapters of serving engines share. Nothing here imports an engine.

An engine such as SGLang renames, fuses and shards tensors in each model's own `load_weights`. sprat
repeats none of that. It shows the model an unquantized checkpoint whose matrices have no storage,
notes which part of each is copied to which layer, and then packs those parts from the files.
"""
