//! Network namespaces, NAT and DNS for sandboxes.
