"""The modelling files that an export carries, for `trust_remote_code=True`. They are copied, and never imported.

They may import only torch and Transformers, and use only what stays the same across Transformers' versions.
"""
