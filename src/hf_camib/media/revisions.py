from hf_camib.media.backbones import without_folders  # noqa: F401
