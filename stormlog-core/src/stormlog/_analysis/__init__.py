"""Turn a recording into findings. Nothing here needs a framework or the job."""
