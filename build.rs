//! Copies the manual for `src/guide.rs`, with its links and pictures as rustdoc needs them.

use std::path::Path;
use std::{env, fs, io};

const SOURCE: &str = "https://docs.rs/crate/tower-weir/latest/source";

/// Rewrites the target of a link from a page in `docs`.
fn target(link: &str) -> String {
    match (link.strip_prefix("../"), link.split_once(".md")) {
        (Some(file), _) => format!("{SOURCE}/{file}"),
        (_, Some((page, anchor))) if !link.contains("://") => {
            format!("crate::guide::{}{anchor}", page.replace('-', "_"))
        }
        _ => link.into(),
    }
}

fn rewrite(line: &str) -> io::Result<String> {
    let mut parts = line.split("](");
    let mut rewritten = parts.next().unwrap_or_default().to_owned();
    for (link, rest) in parts.filter_map(|part| part.split_once(')')) {
        // docs.rs serves no pictures, so they go into the page.
        if line.starts_with("![") {
            let svg = fs::read_to_string(Path::new("docs").join(link))?;
            return Ok(format!("<div style=\"overflow: auto\">{}</div>", svg.replace('\n', " ")));
        }
        rewritten += &format!("]({}){rest}", target(link));
    }
    Ok(rewritten)
}

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=docs");
    let out = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    for page in fs::read_dir("docs")? {
        let page = page?;
        if page.path().extension().is_some_and(|extension| extension == "md") {
            let text = fs::read_to_string(page.path())?;
            let lines = text.lines().map(rewrite).collect::<io::Result<Vec<_>>>()?;
            fs::write(Path::new(&out).join(page.file_name()), lines.join("\n"))?;
        }
    }
    Ok(())
}
