//! Limits from a TOML file, as one layer that can be reloaded. `docs/rules.md` lists every key.

mod compile;
mod file;
mod keys;
mod layer;
mod paths;
mod schema;
mod sequence;
mod values;

pub use layer::RulesLayer;
pub use schema::Rules;
