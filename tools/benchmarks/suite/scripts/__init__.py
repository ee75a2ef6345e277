"""The peers that a user would write with transformers. They import nothing from the rest of Stillhouse."""
