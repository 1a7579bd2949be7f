from hf_camib.media.files import file_digest  # noqa: F401
