"""An app's stored state, and how requests and failures change it. Pure."""
