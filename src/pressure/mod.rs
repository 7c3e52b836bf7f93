//! Overload of the process itself, which no count of requests in flight shows.

pub(crate) mod cpu;
pub(crate) mod cpu_use;
pub(crate) mod delay;
pub(crate) mod gate;
pub(crate) mod layer;
