//! The `[[exempt]]` and `[[priority]]` tables.

use http::request::Parts;

use super::mistake::{Mistake, at};
use crate::error::require;
use crate::http::pattern::Pattern;
use crate::http::routes::{RouteIndex, Routes};
use crate::key::client_ip::{ClientIp, Ranges};
use crate::priority::Priority;
use crate::rules::paths::is_exactly;
use crate::rules::schema::Document;

#[derive(Clone, Copy)]
pub(crate) enum Favour {
    Exempt,
    Priority(Priority),
}

pub(crate) struct Favours {
    index: RouteIndex,
    rules: Vec<FavourRule>,
    client: ClientIp,
}

struct FavourRule {
    paths: Vec<Pattern>,
    addresses: Option<Ranges>,
    favour: Favour,
}

impl Favours {
    pub(super) fn new(document: &Document, client: &ClientIp) -> Result<Self, Mistake> {
        let mut favours =
            Self { index: RouteIndex::default(), rules: Vec::new(), client: client.clone() };
        for (position, rule) in document.exempt.iter().enumerate() {
            let (routes, message) =
                (rule.routes(), "it would exempt everything; give methods, paths or addresses");
            let addresses =
                require(!routes.is_everything() || rule.addresses.is_some(), "paths", message)
                    .and_then(|()| {
                        rule.addresses
                            .as_ref()
                            .map(|ranges| Ranges::parse("addresses", &ranges.0))
                            .transpose()
                    });
            favours.add(routes, addresses.map_err(at("exempt", position))?, Favour::Exempt);
        }
        for rule in &document.priority {
            favours.add(
                rule.routes(),
                None,
                Favour::Priority(rule.level.map(Into::into).unwrap_or_default()),
            );
        }
        Ok(favours)
    }

    fn add(&mut self, routes: Routes, addresses: Option<Ranges>, favour: Favour) {
        self.index.add(&routes);
        self.rules.push(FavourRule { paths: routes.paths, addresses, favour });
    }

    /// The first that applies. Exemptions come before priorities.
    pub(crate) fn find(&self, request: &Parts) -> Option<Favour> {
        let (method, path) = (&request.method, request.uri.path());
        let is_within = |ranges: &Ranges| {
            self.client.certainly_of(request).is_some_and(|address| ranges.contains(address))
        };
        let applies = |rule: &&FavourRule| {
            (rule.paths.is_empty() || rule.paths.iter().any(|pattern| is_exactly(pattern, path)))
                && rule.addresses.as_ref().is_none_or(is_within)
                // The index ignores letter case, but `options` is not the method `OPTIONS`.
                && !method.as_str().contains(|letter: char| letter.is_ascii_lowercase())
        };
        let found = self.index.find(method, path).into_iter();
        found.map(|position| &self.rules[position as usize]).find(applies).map(|rule| rule.favour)
    }
}
