//! The life cycle of sandboxes and templates.
