"""Modelling files for `trust_remote_code=True`. An export copies them; mastercopy never imports them.

They may import only torch and Transformers, and use only what stays the same across Transformers' versions.
"""
