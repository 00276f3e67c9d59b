mod common;
mod model;
mod sealed;
mod upstream;
mod writable;
