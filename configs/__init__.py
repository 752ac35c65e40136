"""The built-in configs. A wheel ships them as `pguide_jax.configs`."""
