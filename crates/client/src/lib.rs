//! A typed client for a Coppice node.
