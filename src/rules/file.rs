//! Reading a rules file, and saying where a mistake is.

use std::fmt;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use toml::de::{DeTable, DeValue};

use super::compile::compiled::{Compiled, Mistake};
use super::schema::Rules;
use crate::error::ConfigError;

const MAX_BYTES: usize = 1 << 20;

pub(super) fn read(path: &Path) -> Result<String, ConfigError> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
    let text = match read {
        Err(error) => Err(format!("it cannot be read: {error}")),
        Ok(length) if length > MAX_BYTES => Err("it is over 1 MiB; use fewer rules".into()),
        Ok(_) => {
            String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text; save it as UTF-8".into())
        }
    };
    text.map_err(|problem: String| ConfigError::new(format!("{}: {problem}", path.display())))
}

/// The line is not quoted, as it may hold a password.
fn located(file: &str, text: &str, offset: usize, problem: &str) -> ConfigError {
    let before = text.get(..offset).unwrap_or(text);
    let start = before.rfind('\n').map_or(0, |end| end + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    let is_bare_key = |key: &&str| {
        !key.is_empty()
            && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.[]".contains(&byte))
    };
    let key = line
        .split('=')
        .next()
        .map(str::trim)
        .filter(is_bare_key)
        .map_or(String::new(), |key| format!(" `{key}`:"));
    let odd_space = line.chars().find(|c| !c.is_ascii() && (c.is_whitespace() || *c == '\u{200b}'));
    let hint = match odd_space {
        Some(space) => format!("; the line has an unusual space, U+{:04X}", u32::from(space)),
        None if line.starts_with("```") => "; remove the Markdown fence".into(),
        None => String::new(),
    };
    ConfigError::new(format!("{file}:{}:{key} {problem}{hint}", before.matches('\n').count() + 1))
}

/// Where the mistake's table has the key that its message names first, or else where it begins.
fn offset_of(mistake: &Mistake, text: &str) -> Option<usize> {
    let (document, message) = (DeTable::parse(text).ok()?, mistake.error.to_string());
    let mut table = document.get_ref().get(mistake.section)?;
    if let DeValue::Array(tables) = table.get_ref() {
        table = tables.get(mistake.index)?;
    }
    let keys = table.get_ref().as_table()?;
    let mut words =
        message.rsplit("\": ").next()?.split(|c: char| !c.is_alphanumeric() && c != '_');
    let named = words.find_map(|word| keys.get_key_value(word));
    Some(named.map_or(table.span().start, |(key, _)| key.span().start))
}

pub(super) fn parse(file: &str, text: &str) -> Result<Rules, ConfigError> {
    let text = text.trim_start_matches('\u{feff}');
    if text.len() > MAX_BYTES {
        return Err(ConfigError::new(format!("{file}: it is over 1 MiB; use fewer rules")));
    }
    let rules: Rules = toml::from_str(text).map_err(|error| {
        located(file, text, error.span().map_or(0, |span| span.start), error.message())
    })?;
    match Compiled::new(&rules, None, &crate::Clock::default(), &Default::default()) {
        Ok(_) => Ok(rules),
        Err(mistake) => Err(located(
            file,
            text,
            offset_of(&mistake, text).unwrap_or(0),
            &mistake.error.to_string(),
        )),
    }
}

impl Rules {
    /// Reads and checks a TOML file of up to 1 MiB. An error names the file, the line and the key.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        parse(&path.as_ref().display().to_string(), &read(path.as_ref())?)
    }
}

/// Reads and checks TOML.
impl FromStr for Rules {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        parse("rules", text)
    }
}

impl fmt::Display for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = self.clone();
        if let Some(redis) = &mut shown.redis {
            let lists =
                redis.cluster.iter_mut().chain(&mut redis.sentinels).flat_map(|urls| &mut urls.0);
            lists.chain(&mut redis.url).for_each(|url| url.redact());
        }
        f.write_str(&toml::to_string(&shown).map_err(|_| fmt::Error)?)
    }
}
