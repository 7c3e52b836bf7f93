//! Overload of the process itself, which no count of requests in flight shows.

mod cpu;
mod cpu_use;
mod delay;

pub(crate) use cpu::{CpuPressure, CpuSource};
pub(crate) use delay::{DEFAULT_MAX_DELAY, SchedulingDelay};
