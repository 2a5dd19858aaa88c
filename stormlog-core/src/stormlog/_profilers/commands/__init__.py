"""The commands `gpumemprof`, `tfmemprof` and `jaxmemprof`."""
