"""The measurements behind the manual. `python -m bench` lists them."""
