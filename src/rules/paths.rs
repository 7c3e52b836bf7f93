//! Finding the rules whose patterns match a path, in time that does not grow with their number.
//!
//! Patterns are axum's. A path is tried as a router reads it, and also as servers that tidy paths
//! first would, so that no other spelling of it dodges a limit.

use std::borrow::Cow;
use std::collections::HashMap;

use http::Method;
use percent_encoding::percent_decode_str;
use smallvec::SmallVec;

use super::values::{List, Spelled, Text};

const MAX_SEGMENTS: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Pattern {
    pub(super) text: String,
    segments: Vec<Segment>,
}

#[derive(Clone, Debug, PartialEq)]
enum Segment {
    /// Decoded.
    Literal(String),
    Parameter(String),
    Rest(String),
}

type Segments<'a> = SmallVec<[Cow<'a, str>; 8]>;
pub(crate) type Matches = SmallVec<[u32; 8]>;

fn decode(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}

fn lower(text: &str) -> Cow<'_, str> {
    if text.bytes().any(|byte| byte.is_ascii_uppercase()) {
        text.to_ascii_lowercase().into()
    } else {
        text.into()
    }
}

impl Spelled for Pattern {
    fn read(text: &str) -> Result<Self, String> {
        let bad = |fix: &str| format!("{text:?} is not a path pattern; {fix}");
        let parts: Vec<_> =
            text.strip_prefix('/').ok_or_else(|| bad("start it with \"/\""))?.split('/').collect();
        let segment = |(index, part): (usize, &&str)| match part
            .strip_prefix('{')
            .and_then(|name| name.strip_suffix('}'))
        {
            Some(name) if name.trim_start_matches('*').is_empty() || name.contains(['{', '}']) => {
                Err(bad("give each parameter one name, like {id}"))
            }
            Some(name) if !name.starts_with('*') => Ok(Segment::Parameter(name.into())),
            Some(name) if index + 1 == parts.len() => Ok(Segment::Rest(name[1..].into())),
            _ if part.starts_with(':') || part.contains(['{', '}', '*', '?', ' ']) => Err(bad(
                "write a whole segment as {id}, the rest of the path as a last {*rest}, and no query",
            )),
            _ => Ok(Segment::Literal(decode(part).into())),
        };
        if parts.len() > MAX_SEGMENTS {
            return Err(bad("use at most 64 segments"));
        }
        Ok(Self {
            text: text.into(),
            segments: parts.iter().enumerate().map(segment).collect::<Result<_, _>>()?,
        })
    }

    fn spell(&self) -> String {
        self.text.clone()
    }
}

fn as_routed(path: &str) -> Segments<'_> {
    path.strip_prefix('/').unwrap_or(path).split('/').map(decode).collect()
}

/// Drops `;parameters`, empty segments and dots.
fn tidied<'a, 'b>(segments: impl Iterator<Item = &'a str>) -> Segments<'b> {
    let mut tidy = Segments::new();
    for segment in segments {
        match segment.split(';').next().unwrap_or(segment) {
            "" | "." => {}
            ".." => _ = tidy.pop(),
            name => tidy.push(name.to_owned().into()),
        }
    }
    if tidy.is_empty() { [Cow::from("")].into_iter().collect() } else { tidy }
}

fn is_tidy(path: &str) -> bool {
    let is_odd = |pair: &[u8]| matches!(pair, [b'/', b'/' | b'.'] | [_, b'%' | b';' | b'\\']);
    !path.as_bytes().windows(2).any(is_odd) && (path == "/" || !path.ends_with('/'))
}

/// The ways in which a server might read `path`, the tidiest first.
fn readings(path: &str) -> SmallVec<[Segments<'_>; 1]> {
    let (routed, mut all) = (as_routed(path), SmallVec::new());
    if !is_tidy(path) {
        all.push(tidied(decode(path).split(['/', '\\'])));
        all.push(tidied(routed.iter().map(AsRef::as_ref)));
    }
    all.push(routed);
    all
}

impl Pattern {
    pub(super) fn has_parameter(&self, wanted: &str) -> bool {
        self.segments.iter().any(|segment| matches!(segment, Segment::Parameter(name) | Segment::Rest(name) if name == wanted))
    }

    /// Without a final slash, which tidied paths do not have.
    fn tidy_segments(&self) -> &[Segment] {
        match self.segments.split_last() {
            Some((Segment::Literal(last), rest)) if last.is_empty() && !rest.is_empty() => rest,
            _ => &self.segments,
        }
    }

    fn fits(pattern: &[Segment], path: &[Cow<'_, str>], equal: fn(&str, &str) -> bool) -> bool {
        match (pattern, path) {
            ([], path) => path.is_empty(),
            ([Segment::Rest(_)], path) => has_rest(path),
            ([Segment::Parameter(_), pattern @ ..], [first, path @ ..]) => {
                !first.is_empty() && Self::fits(pattern, path, equal)
            }
            ([Segment::Literal(name), pattern @ ..], [first, path @ ..]) => {
                equal(name, first) && Self::fits(pattern, path, equal)
            }
            _ => false,
        }
    }

    /// Whether `path` is this pattern's beyond doubt. Exemptions and priorities go by this, as
    /// `/health/../admin` must not be exempt.
    pub(super) fn is_exactly(&self, path: &str) -> bool {
        let routed = as_routed(path);
        let unslashed = if routed.len() > 1 && path.ends_with('/') {
            &routed[..routed.len() - 1]
        } else {
            &routed[..]
        };
        let is_plain = is_tidy(path) || readings(path)[0][..] == *unslashed;
        // A router compares a path as it was sent, where `%68` is not `h`.
        let is_needless = |escape: &str| {
            let byte = escape.get(..2).and_then(|hex| u8::from_str_radix(hex, 16).ok());
            byte.is_some_and(|byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte))
        };
        is_plain
            && !path.split('%').skip(1).any(is_needless)
            && Self::fits(&self.segments, &routed, |name, given| name == given)
    }

    /// If `path` matches: the value of the parameter `wanted`, or an empty one if there is none.
    pub(super) fn capture(&self, path: &str, wanted: &str) -> Option<String> {
        let pattern = self.tidy_segments();
        let path = readings(path)
            .into_iter()
            .find(|path| Self::fits(pattern, path, str::eq_ignore_ascii_case))?;
        let value = pattern.iter().enumerate().find_map(|(index, segment)| match segment {
            Segment::Parameter(name) if name == wanted => Some(path[index].to_string()),
            Segment::Rest(name) if name == wanted => Some(path[index..].join("/")),
            _ => None,
        });
        Some(value.unwrap_or_default())
    }
}

fn has_rest(path: &[Cow<'_, str>]) -> bool {
    path.len() > 1 || path.first().is_some_and(|first| !first.is_empty())
}

/// Rules by their methods and paths.
#[derive(Debug, Default)]
pub(super) struct Index {
    root: Node,
    everywhere: Vec<u32>,
    methods: Vec<Vec<Method>>,
}

#[derive(Debug, Default)]
struct Node {
    literals: HashMap<String, Node, ahash::RandomState>,
    parameter: Option<Box<Node>>,
    here: Vec<u32>,
    rest: Vec<u32>,
}

impl Node {
    fn insert(&mut self, pattern: &[Segment], rule: u32) {
        match pattern {
            [] => self.here.push(rule),
            [Segment::Rest(_), ..] => self.rest.push(rule),
            [Segment::Parameter(_), pattern @ ..] => {
                self.parameter.get_or_insert_default().insert(pattern, rule)
            }
            [Segment::Literal(name), pattern @ ..] => {
                self.literals.entry(lower(name).into()).or_default().insert(pattern, rule)
            }
        }
    }

    fn find(&self, path: &[Cow<'_, str>], found: &mut Matches) {
        let Some((first, rest)) = path.split_first() else {
            return found.extend_from_slice(&self.here);
        };
        if has_rest(path) {
            found.extend_from_slice(&self.rest);
        }
        let next = [
            self.literals.get(&*lower(first)),
            self.parameter.as_deref().filter(|_| !first.is_empty()),
        ];
        next.into_iter().flatten().for_each(|node| node.find(rest, found));
    }

    fn most_matches(&self) -> usize {
        let literal = self.literals.values().map(Self::most_matches).max().unwrap_or(0);
        let deeper = self.rest.len()
            + literal
            + self.parameter.as_ref().map_or(0, |node| node.most_matches());
        deeper.max(self.here.len())
    }
}

impl Index {
    /// Rules are numbered in the order in which they are added.
    pub(super) fn add(&mut self, methods: &List<Text<Method>>, paths: &List<Text<Pattern>>) {
        let rule = self.methods.len() as u32;
        let mut methods: Vec<_> = methods.0.iter().map(|method| method.0.clone()).collect();
        // Routers give HEAD to the GET handler.
        methods.extend(methods.contains(&Method::GET).then_some(Method::HEAD));
        self.methods.push(methods);
        self.everywhere.extend(paths.is_empty().then_some(rule));
        paths.0.iter().for_each(|pattern| self.root.insert(pattern.0.tidy_segments(), rule));
    }

    /// The most rules that one reading of a path can match.
    pub(super) fn most_matches(&self) -> usize {
        self.everywhere.len() + self.root.most_matches()
    }

    /// In order, and each once.
    pub(super) fn find(&self, method: &Method, path: &str) -> Matches {
        let mut found = Matches::from_slice(&self.everywhere);
        if self.methods.len() > self.everywhere.len() {
            readings(path).iter().for_each(|reading| self.root.find(reading, &mut found));
        }
        found.retain(|rule| {
            let methods = &self.methods[*rule as usize];
            methods.is_empty()
                || methods
                    .iter()
                    .any(|wanted| wanted.as_str().eq_ignore_ascii_case(method.as_str()))
        });
        found.sort_unstable();
        found.dedup();
        found
    }
}
