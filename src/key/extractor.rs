//! Keys from axum's extractors, which may be async.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::FromRequestParts;
use http::request::Parts;

use super::source::{KeySource, Lookup, write_present};
use super::value::KeyValue;

type Value = Option<Arc<dyn KeyValue + Send + Sync>>;

/// What extractor keys have found, each under its key's number, so that none runs twice.
#[derive(Clone, Default)]
struct Extracted(Vec<(u64, Value)>);

fn extracted(request: &Parts, id: u64) -> Option<&Value> {
    let Extracted(values) = request.extensions.get()?;
    values.iter().find_map(|(owner, value)| (*owner == id).then_some(value))
}

pub(super) fn source<S, E, K>(
    state: S,
    value: impl Fn(E) -> Option<K> + Send + Sync + 'static,
) -> KeySource<Parts>
where
    S: Send + Sync + 'static,
    E: FromRequestParts<S> + 'static,
    K: KeyValue + Send + Sync + 'static,
{
    static KEYS: AtomicU64 = AtomicU64::new(0);
    let id = KEYS.fetch_add(1, Relaxed);
    let shared = Arc::new((state, value));
    let lookup: Lookup<Parts> = Arc::new(move |request| {
        let shared = shared.clone();
        Box::pin(async move {
            if extracted(request, id).is_none() {
                let (state, value) = &*shared;
                let value = E::from_request_parts(request, state).await.ok().and_then(value);
                let value = value.map(|value| Arc::new(value) as _);
                request.extensions.get_or_insert_default::<Extracted>().0.push((id, value));
            }
        })
    });
    let mut source = KeySource::new(move |request, key| {
        write_present(extracted(request, id).and_then(Option::as_ref), key)
    });
    source.lookups.push(lookup);
    source
}
