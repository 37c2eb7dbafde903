"""The client: contexts, handles, placement and streams. Private; `farhand` exports what is public."""

# Tensors call dispatch and dispatch makes tensors. The cycle resolves when it is entered here.
from farhand.client import dispatch as dispatch
