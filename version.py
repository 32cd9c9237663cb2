"""The product's version, recorded in every commit and export."""

VERSION = "0.2.0"
