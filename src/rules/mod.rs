//! Limits from a TOML file, as one layer that can be reloaded.
//!
//! [`guide::rules`](crate::guide::rules) lists every key.

mod compile;
mod file;
mod gate;
mod keys;
mod layer;
mod paths;
mod schema;
mod stage;
mod values;

pub use file::Rules;
pub use layer::{RulesLayer, RulesLayerBuilder};
