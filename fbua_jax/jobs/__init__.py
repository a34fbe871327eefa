"""The engine under every command: small jobs in a store, and what is read from them."""
