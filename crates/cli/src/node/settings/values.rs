//! The types of settings that need a parser of their own.

use std::path::PathBuf;
use std::str::FromStr;

use coppice_model::{Size, Wanted};

/// Written in MiB, or with a unit. Every unit is a power of 1024.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bytes(pub u64);

impl FromStr for Bytes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_lowercase();
        let (number, unit) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let scale = match unit.trim() {
            "" | "m" | "mb" | "mib" => Some(1 << 20),
            "g" | "gb" | "gib" => Some(1 << 30),
            "t" | "tb" | "tib" => Some(1 << 40),
            _ => None,
        };
        let bytes = scale.and_then(|scale| number.parse::<u64>().ok()?.checked_mul(scale));
        let bytes = bytes.filter(|&bytes| bytes >= 64 << 20);
        bytes.map(Self).ok_or("expected a size of 64M or more, such as 512M, 100G or 2T")
    }
}

#[derive(Clone, Copy)]
pub struct Switch(pub bool);

impl FromStr for Switch {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match &*text.to_lowercase() {
            "on" | "true" | "yes" | "1" => Ok(Self(true)),
            "off" | "false" | "no" | "0" => Ok(Self(false)),
            _ => Err("expected on or off"),
        }
    }
}

#[derive(Clone)]
pub enum CatalogPlace {
    File(PathBuf),
    Postgres(String),
}

impl FromStr for CatalogPlace {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().split_once("://").map(|(scheme, _)| scheme.to_lowercase()).as_deref() {
            Some("postgres" | "postgresql") => Ok(Self::Postgres(text.trim().to_owned())),
            None if !text.is_empty() => Ok(Self::File(text.into())),
            _ => Err("expected postgres://USER@HOST/DATABASE, or a file"),
        }
    }
}

#[derive(Clone)]
pub struct Advertised(pub String);

impl FromStr for Advertised {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().trim_end_matches('/').to_lowercase();
        let is_usable = text.parse::<http::Uri>().is_ok_and(|url| {
            let is_plain = |it: &http::uri::Authority| {
                let port = it.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
                !["", "0.0.0.0", "[::]"].contains(&it.host())
                    && format!("{}{port}", it.host()) == it.as_str()
            };
            matches!(url.scheme_str(), Some("http" | "https"))
                && url.authority().is_some_and(is_plain)
                && url.path_and_query().is_none_or(|rest| rest == "/")
        });
        is_usable
            .then_some(Self(text))
            .ok_or("expected an address that other hosts can reach, such as http://10.0.0.5:8000")
    }
}

#[derive(Clone)]
pub struct CgroupPath(pub PathBuf);

impl FromStr for CgroupPath {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_plain = text.split('/').all(|name| !matches!(name, "" | "." | ".."));
        is_plain
            .then(|| Self(text.into()))
            .ok_or("expected a relative path, such as sandboxes.slice")
    }
}

#[derive(Clone)]
pub struct SizeClass(pub String, pub Wanted);

impl FromStr for SizeClass {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, numbers) = text.split_once('=').unwrap_or_default();
        let numbers: Result<Vec<u32>, _> = numbers.split(':').map(str::parse).collect();
        let size = match numbers.as_deref() {
            Ok([cpus, memory, disk @ ..]) if disk.len() < 2 => Wanted {
                cpus: Some(*cpus),
                memory_mib: Some(*memory),
                disk_mib: disk.first().map(|&mib| mib.into()),
            },
            _ => return Err(format!("`{text}` is not NAME=CPUS:MEMORY[:DISK]")),
        };
        size.or(Size::DEFAULT).check().map_err(|error| error.to_string())?;
        Ok(Self(name.to_owned(), size))
    }
}
