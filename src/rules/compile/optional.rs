//! Applies the optional keys of a table to a builder.

pub(super) fn set<B, T>(builder: B, value: Option<T>, apply: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => apply(builder, value),
        None => builder,
    }
}

pub(super) fn when<B>(builder: B, flag: Option<bool>, apply: impl FnOnce(B) -> B) -> B {
    if flag == Some(true) { apply(builder) } else { builder }
}
