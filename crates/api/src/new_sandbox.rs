//! Checks a request for a sandbox. What the node does not do is refused, never ignored.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use axum::http::HeaderMap;
use coppice_library::StartFrom;
use coppice_model::ids::digest;
use coppice_model::labels::{self, Carry};
use coppice_model::{Egress, Idempotency, Ingress, Lifecycle, Wanted, boot_args};
use coppice_orchestrator::{Content, Create, Mount, OwnDefaults};
use coppice_protocol::api::{
    AttachedDrive, Network, NewContainer, NewSandbox, StringMap, VolumeMount,
};
use coppice_protocol::envd;
use coppice_protocol::networks::Join;
use coppice_protocol::templates::BASE;
use serde_json::{Value, json};

use crate::error::{ApiError, Result, ensure};
use crate::images::credentials;
use crate::{Options, idempotency};

const RETENTION_SECONDS: RangeInclusive<u64> = 3600..=100 * 366 * 86400;
/// Linux passes a program no variable above 128 KiB, and little more than 2 MiB in all.
const MAX_VARIABLE: usize = 127 << 10;
/// The most pairs, and the most bytes in all their names and values.
const MAX_ENV: (usize, usize) = (2048, 512 << 10);
const MAX_PORTS: usize = 1024;
/// In bytes: a domain with a port, and an image's name with its tag and digest.
const MAX_HOST: usize = 300;
const MAX_IMAGE: usize = 1024;

fn check_length(what: &str, text: &str, most: usize) -> Result<()> {
    let length = text.len();
    ensure(length <= most, format!("{what} has {length} bytes, and the limit is {most}"))
}

pub(crate) fn check(
    request: NewSandbox,
    headers: &HeaderMap,
    options: &Options,
    default_timeout: u32,
) -> Result<Create> {
    let idempotency = idempotency::key(headers)?
        .map(|key| Idempotency { key: key.into(), request: digest(json!(request).to_string()) });
    request.other.iter().try_for_each(|(field, value)| check_other(field, value))?;
    let env = request.env_vars.unwrap_or_default();
    for (name, value) in &env {
        let bad_name = name.is_empty() || name.contains(['=', '\0']);
        if bad_name || value.contains('\0') || name.len() + value.len() > MAX_VARIABLE {
            return Err(ApiError::invalid(format!(
                "envVars has `{name:.64}`, but a variable needs a name without `=`, no NUL, and at \
                 most {MAX_VARIABLE} bytes"
            )));
        }
    }
    labels::check_size("envVars", &env, MAX_ENV)?;
    let metadata = request.metadata.unwrap_or_default();
    labels::check(&metadata)?;
    let labelled =
        metadata.get(labels::CHECKPOINT_SECONDS).map(|seconds| seconds.parse().unwrap_or(0));
    let checkpoint_seconds = request.checkpoint_seconds.or(labelled);
    ensure(
        checkpoint_seconds != Some(0),
        "checkpointSeconds must be a whole number, and at least 1",
    )?;
    let policy = Lifecycle {
        checkpoint_seconds,
        auto_pause: request.auto_pause.unwrap_or(false),
        auto_pause_disk_only: request.auto_pause_memory == Some(false),
        auto_resume: request.auto_resume.is_some_and(|resume| resume.enabled),
        retention_seconds: check_retention(request.paused_retention_seconds)?,
        ..Lifecycle::default().with_labels(&metadata)?
    };
    let carry = metadata.get(labels::CARRY).map(|text| Carry::parse(text)).transpose()?;
    ensure(carry.is_none() || request.container.is_none(), "container excludes coppice.carry")?;
    let is_possible = !policy.auto_pause_disk_only || policy.auto_pause && !policy.auto_resume;
    ensure(is_possible, "autoPauseMemory: false needs autoPause, and excludes autoResume")?;

    // The SDKs send `base` when their caller names no template.
    let labelled = options.image_key.as_ref().and_then(|key| metadata.get(key)).cloned();
    let names_image =
        labelled.is_some() && request.image.is_none() && matches!(&*request.template_id, "" | BASE);
    let from = match (request.image, &*request.template_id, labelled) {
        (label, "", _) if let Some(container) = &request.container => {
            check_container(container)?;
            let (id, has_own) = (
                container.image_id.clone(),
                request.init.is_some() || request.extra_boot_args.is_some(),
            );
            ensure(
                !has_own && request.credentials.is_none(),
                "container excludes init, extraBootArgs and credentials",
            )?;
            label
                .iter()
                .try_for_each(|label| check_length("the image's name", label, MAX_IMAGE))?;
            StartFrom::Named { label: label.unwrap_or_else(|| id.clone()), id }
        }
        _ if request.container.is_some() => {
            return Err(ApiError::invalid("container excludes templateID"));
        }
        (Some(image), "", _) | (None, "" | BASE, Some(image)) => {
            check_length("the image's name", &image, MAX_IMAGE)?;
            StartFrom::Image(image, credentials(request.credentials))
        }
        (None, "", _) => return Err(ApiError::invalid("templateID is missing, and so is image")),
        (None, _, _) if request.credentials.is_none() => StartFrom::Template(request.template_id),
        _ => return Err(ApiError::invalid("templateID excludes image and credentials")),
    };
    let class = size_class(&metadata, options, names_image)?;
    let size = Wanted {
        cpus: request.cpu_count.or(class.cpus),
        memory_mib: request.memory_mb.or(class.memory_mib),
        disk_mib: request.disk_size_mb.or(class.disk_mib),
    };
    let volumes = request.volume_mounts.into_iter().flatten().map(volume);
    let mounts = volumes
        .chain(request.attached_drives.into_iter().flatten().map(drive))
        .chain(
            metadata
                .get(labels::DRIVES)
                .into_iter()
                .flat_map(|it| it.split_terminator(','))
                .map(labelled_drive),
        )
        .collect::<Result<_>>()?;
    let mut network = request.network.unwrap_or_default();
    network.allow_internet_access = request.allow_internet_access.or(network.allow_internet_access);
    let is_container = request.container.is_some();
    if is_container {
        // As in Docker, its ports are open only to those who are given them.
        network.allow_public_traffic.get_or_insert(false);
    }
    let join = |text: &str| {
        let mut names = text.split(':').map(|name| name.trim().to_owned());
        Join { name: names.next().unwrap_or_default(), aliases: names.collect(), address: None }
    };
    let labelled =
        metadata.get(labels::NETWORKS).into_iter().flat_map(|list| list.split_terminator(','));
    let networks = request.networks.into_iter().flatten().chain(labelled.map(join)).collect();
    let is_path =
        |path: &String| path.starts_with('/') && path.len() < 4096 && !path.contains('\0');
    ensure(request.init.iter().all(is_path), "init must be an absolute path, such as /sbin/init")?;
    let boot_args = request.extra_boot_args.as_deref().map(boot_args::check).transpose()?;
    let boot_args = boot_args.filter(|args| !args.is_empty());
    Ok(Create {
        from,
        size,
        mounts,
        timeout: request.timeout.unwrap_or(if is_container { u32::MAX } else { default_timeout }),
        metadata,
        env,
        policy,
        ingress: take_ingress(&mut network)?,
        egress: check_egress(network)?,
        idempotency,
        reboot: request.memory == Some(false) || boot_args.is_some(),
        networks,
        container: request.container,
        carry,
        defaults: OwnDefaults {
            init: request.init,
            boot_args,
            extension_params: request.custom_extension_params,
        },
    })
}

fn check_container(container: &NewContainer) -> Result<()> {
    let main = &container.main;
    if let Some(field) = main.other.keys().next() {
        return Err(ApiError::invalid(format!("unknown field `container.{field:.64}`")));
    }
    ensure(main.command.first().is_some_and(|it| !it.is_empty()), "no command specified")?;
    let is_word = |text: &String| {
        (1..=253).contains(&text.len()) && text.bytes().all(|it| it.is_ascii_graphic())
    };
    ensure(
        main.hostname.iter().all(|it| is_word(it) && it.len() <= 64),
        "a host name is one word of up to 64 characters",
    )?;
    let is_line =
        |(address, name): &(String, String)| address.parse::<IpAddr>().is_ok() && is_word(name);
    ensure(main.hosts.iter().all(is_line), "each of a container's hosts is an address and a name")?;
    let paths = main.tmpfs.keys().chain(&main.binds).chain(&main.folders).chain(&container.workdir);
    match paths.into_iter().find(|path| !path.starts_with('/')) {
        Some(path) => Err(ApiError::invalid(format!("the path `{path:.200}` must be absolute"))),
        None => Ok(()),
    }
}

/// On a node with no classes `size` is a label like any other, unless the metadata `names_image`
/// too. That is how slime asks for a size.
fn size_class(metadata: &StringMap, options: &Options, names_image: bool) -> Result<Wanted> {
    let Some(name) = metadata.get("size").filter(|_| names_image || !options.sizes.is_empty())
    else {
        return Ok(Wanted::default());
    };
    let known = || match options.sizes.is_empty() {
        true => "the node's, which has none: its operator names sizes with --size-class".to_owned(),
        false => options.sizes.keys().cloned().collect::<Vec<_>>().join(", "),
    };
    let unknown = || {
        ApiError::invalid(format!("the size `{name:.64}` in metadata is not one of {}", known()))
    };
    options.sizes.get(name).copied().ok_or_else(unknown)
}

fn mount(path: &str, read_only: bool, of: Content) -> Result<Mount> {
    let names: Vec<_> = path.split('/').filter(|name| !name.is_empty() && *name != ".").collect();
    let is_free =
        names.first().is_some_and(|top| !["proc", "sys", "dev", ".coppice"].contains(top));
    let is_plain = path.starts_with('/')
        && !names.contains(&"..")
        && !path.contains('\0')
        && path.len() < 4096;
    ensure(
        is_free && is_plain,
        format!("`{path:.200}` cannot be a mount point: give an absolute path below /"),
    )?;
    Ok(Mount { path: format!("/{}", names.join("/")), read_only, of })
}

fn volume(VolumeMount { name, path, read_only }: VolumeMount) -> Result<Mount> {
    let (path, marked) = path.strip_suffix(":ro").map_or((&*path, false), |path| (path, true));
    mount(path, read_only || marked, Content::Volume(name))
}

fn labelled_drive(text: &str) -> Result<Mount> {
    let at = text.find(":/").ok_or_else(|| {
        ApiError::invalid(format!("{} is SNAPSHOT:/path[,...], not `{text:.200}`", labels::DRIVES))
    })?;
    mount(text[at + 1..].trim(), true, Content::Snapshot(text[..at].trim().into()))
}

fn drive(drive: AttachedDrive) -> Result<Mount> {
    let label = drive.image.xor(drive.source.map(|source| source.image));
    let path = drive.mount_path.or(drive.drive_id.map(|id| format!("/mnt/{id}")));
    if let Some(snapshot) = drive.snapshot_id {
        let is_plain =
            label.is_none() && drive.credentials.is_none() && drive.disk_size_mb.is_none();
        let path =
            path.filter(|_| is_plain && drive.read_only != Some(false)).ok_or_else(|| {
                ApiError::invalid(
                    "a drive of a snapshot is read-only, and has only a mountPath or driveID",
                )
            })?;
        return mount(&path, true, Content::Snapshot(snapshot));
    }
    let incomplete =
        || ApiError::invalid("each of attachedDrives needs one image, and a mountPath or driveID");
    let (label, path) = label.zip(path).ok_or_else(incomplete)?;
    check_length("the name of a drive's image", &label, MAX_IMAGE)?;
    let image = Content::Image {
        label,
        credentials: credentials(drive.credentials),
        disk_mib: drive.disk_size_mb,
    };
    mount(&path, drive.read_only.unwrap_or(true), image)
}

fn take_ingress(network: &mut Network) -> Result<Ingress> {
    let ingress = Ingress {
        traffic_token: (network.allow_public_traffic.take() == Some(false)).then(String::new),
        mask_host: network.mask_request_host.take().filter(|mask| !mask.is_empty()),
        hides_loopback: network.expose_localhost_ports.take() == Some(false),
        https_ports: network.https_ports.take().unwrap_or_default(),
    };
    let mask = ingress.mask_host.as_deref().unwrap_or_default();
    check_length("network.maskRequestHost", mask, MAX_HOST)?;
    ensure(
        ingress.https_ports.len() <= MAX_PORTS,
        format!("network.httpsPorts may have {MAX_PORTS} entries"),
    )?;
    let is_host =
        |mask: &String| mask.replace("${PORT}", "1").parse::<axum::http::uri::Authority>().is_ok();
    ensure(
        ingress.mask_host.iter().all(is_host),
        "network.maskRequestHost must be a host, and may have a port",
    )?;
    ensure(
        !ingress.https_ports.contains(&envd::PORT),
        "network.httpsPorts cannot have envd's port",
    )?;
    Ok(ingress)
}

pub(crate) fn check_egress(network: Network) -> Result<Egress> {
    let at_create = network.allow_public_traffic.or(network.expose_localhost_ports).is_some()
        || network.mask_request_host.is_some()
        || network.https_ports.is_some();
    ensure(!at_create, "only what may go out can be changed: the other fields are set at create")?;
    let egress = Egress {
        allow: network.allow_out.unwrap_or_default(),
        deny: network.deny_out.unwrap_or_default(),
        dns_servers: network.dns_servers.unwrap_or_default(),
        internet: network.allow_internet_access,
        rules: network.rules.unwrap_or_default(),
        proxy: network.egress_proxy.map(Box::new),
    };
    for entry in egress.allow.iter().chain(&egress.deny) {
        check_length("an entry of allowOut or denyOut", entry, MAX_HOST)?;
    }
    egress.policy()?;
    Ok(egress)
}

pub(crate) fn check_retention(seconds: Option<u64>) -> Result<Option<u64>> {
    let is_in_range = seconds.is_none_or(|seconds| RETENTION_SECONDS.contains(&seconds));
    ensure(is_in_range, "pausedRetentionSeconds must be from 1 hour to 100 years").map(|()| seconds)
}

/// Accepts a field only with a value that asks for what the node does anyway. Older SDKs send
/// their defaults.
fn check_other(field: &str, value: &Value) -> Result<()> {
    let accepted = match field {
        // The SDK starts the gateway itself, after the create.
        "mcp" => value.is_object(),
        "secure" => value == true,
        "iam" => *value == json!({}),
        _ => return Err(ApiError::invalid(format!("unknown field `{field:.64}`"))),
    };
    ensure(
        accepted || value.is_null(),
        format!("`{field}` is not supported with the value {:.200}", value.to_string()),
    )
}
