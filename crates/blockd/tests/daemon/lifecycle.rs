use std::{
    fs::File,
    io::{BufRead, BufReader, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    time::Duration,
};

use coppice_blockd::{Backend, Blockd, Config};
use tokio::task::JoinSet;

use crate::node::{Drive, Node, Outcome, eventually, on_both_backends, run};

on_both_backends!(the_next_server_adopts_what_was_left, a_burst_of_requests_leaks_nothing);

async fn the_next_server_adopts_what_was_left(node: &Node) -> Outcome {
    let first = node.connect().await?;
    let mut disk = first.attach("vm", &[node.base]).await?;
    let view = first.view("vm", &[node.base]).await?;
    Drive::open(disk.path())?.fill(0, 512, 1)?;
    disk.seal().await?;
    let (disks, views) = first.adopt().await?;
    assert!(disks.is_empty() && views.is_empty(), "they have handles");
    let left = (disk.path().to_owned(), disk.layers(), view.path().to_owned());
    disk.leave();
    view.leave();
    first.shutdown().await;
    drop(first);

    let second = node.connect().await?;
    let (disks, views) = second.adopt().await?;
    assert_eq!((disks.len(), views.len(), disks[0].name(), views[0].name()), (1, 1, "vm", "vm"));
    assert_eq!((disks[0].path().to_owned(), disks[0].layers(), views[0].path().to_owned()), left);
    drop((disks, views));
    second.shutdown().await;
    assert!(!node.is_mounted());
    Ok(())
}

async fn a_burst_of_requests_leaks_nothing(node: &Node) -> Outcome {
    let blockd = node.connect().await?;
    let mut tasks = JoinSet::new();
    for byte in 1..=100 {
        let (blockd, stack) = (blockd.clone(), [node.base]);
        tasks.spawn(async move {
            let abandoned = tokio::time::timeout(Duration::ZERO, blockd.view("gone", &stack)).await;
            drop(abandoned);
            (byte, blockd.attach("same name", &stack).await)
        });
    }
    let mut disks = Vec::new();
    for (byte, disk) in tasks.join_all().await {
        let disk = disk?;
        Drive::open(disk.path())?.fill(0, 512, byte)?;
        disks.push((byte, disk));
    }
    node.kill("worker").await;
    for (byte, disk) in &disks {
        assert_eq!(Drive::open(disk.path())?.read(0, 512)?, [*byte; 512]);
    }
    let paths: Vec<_> = disks.into_iter().map(|(_, disk)| disk.path().to_owned()).collect();
    blockd.shutdown().await;
    assert!(!paths.iter().any(|path| path.exists()));
    Ok(())
}

#[test]
fn clients_that_start_at_once_share_a_daemon_that_ends_with_them() {
    run(Backend::Fuse, async |node| {
        let clients = tokio::try_join!(node.connect(), node.connect(), node.connect())?;
        node.await_pair().await;
        clients.0.view("cached", &[node.base]).await?.release().await;
        drop(clients);
        eventually("the daemon exits", || node.processes("").is_empty()).await;
        assert!(!node.is_mounted());
        Ok(())
    });
}

#[test]
fn a_bad_start_names_its_cause() {
    run(Backend::Fuse, async |node| {
        let failure = async |config| Blockd::start(config).await.unwrap_err().to_string();
        let good = || node.config.clone();
        let error = failure(Config { program: node.path("absent"), ..good() }).await;
        assert!(error.starts_with("cannot run") && error.ends_with("absent"), "{error}");
        let error = failure(Config { dir: node.layers.file(node.base).join("x"), ..good() }).await;
        assert!(error.contains("Not a directory"), "{error}");

        let _running = node.connect().await?;
        let error = failure(Config { layers: node.path("other"), ..good() }).await;
        assert!(error.starts_with("the running block daemon serves"), "{error}");
        Ok(())
    });
}

#[test]
fn requests_can_be_repeated_and_bad_ones_are_refused() {
    run(Backend::Fuse, async |node| {
        let blockd = node.connect().await?;
        let folder = File::open(&node.config.dir)?;
        let stream = UnixStream::connect(format!("/proc/self/fd/{}/socket", folder.as_raw_fd()))?;
        let ask = |request: &str| {
            writeln!(&stream, "{request}").unwrap();
            BufReader::new(&stream).lines().next().unwrap().unwrap()
        };
        assert!(ask("nonsense").contains("cannot understand a request"));
        assert!(ask(r#"{"version":2,"request":"new"}"#).contains("speaks version 1, not 2"));
        let attach = serde_json::json!({"version": 1, "request": {"attach": {
            "key": 7, "name": "once", "layers": [node.base], "backend": "fuse", "rate": {},
        }}});
        assert_eq!(ask(&attach.to_string()), ask(&attach.to_string()));
        let [disk] = blockd.adopt().await?.0.try_into().unwrap();
        Ok(disk.detach().await?)
    });
}
