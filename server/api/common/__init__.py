"""What the protocols share: parsing bodies, options, histories and writing responses."""
