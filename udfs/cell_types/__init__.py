"""Cell-type references and deconvolution."""
