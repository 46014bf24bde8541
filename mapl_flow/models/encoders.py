"""Goes when its last importer has moved."""


def encoder_for(name: str) -> object:
    from mapl_graphs.encoders import encoder_for

    return encoder_for(name)
