"""Recognises the modules of a transformers model that the kernels can compute.

Attribute names only suggest what a module is. What decides is how it behaves on test inputs, in the
model's dtype and on its device, so no class name has to be trusted.
"""
