//! All tests through the public API, in one binary so that it links once.
#![allow(clippy::disallowed_methods, reason = "tests measure time from outside")]

mod algorithms;
mod answers;
mod breaker;
mod concurrency;
mod config;
mod conformance;
mod fallback;
mod heap;
mod hosts;
mod keys;
mod memory;
mod monitoring;
mod neighbours;
mod overload;
mod pacing;
mod policies;
mod pressure;
mod queueing;
mod reloading;
mod retry;
mod rules;
mod sockets;
mod streams;
mod support;
mod throttle;
mod with_many_layers;
