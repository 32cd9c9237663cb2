"""SQL bindings of the definitions in `epiduck.genomics`."""
