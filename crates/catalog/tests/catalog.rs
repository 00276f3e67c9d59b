//! The catalog on a real SQLite file.
#![cfg(test)]

use coppice_catalog::{Catalog, Filter, SandboxRow, TemplateKey, TemplateRow, Usage};
use coppice_layers::LayerId;

fn template(id: &str, owner: &str, created_at: i64) -> TemplateRow<String> {
    let (name, tag) = (Some(format!("name-{id}")), "default".to_owned());
    let key = TemplateKey { id: id.to_owned(), tag, owner: owner.to_owned(), name };
    TemplateRow { key, source: None, created_at, usage: Usage::default(), record: id.to_owned() }
}

#[tokio::test]
async fn a_layer_is_unused_once_its_last_record_lets_go() {
    let dir = tempfile::tempdir().unwrap();
    let catalog = Catalog::open(&dir.path().join("catalog.db")).await.unwrap();
    let all = [(); 3].map(|()| LayerId::random());
    let [a, b, c] = all;
    let sandbox = |layers| SandboxRow {
        id: "s",
        owner: "me",
        template_id: "t",
        layers,
        record: &(),
        state: &[],
    };
    catalog.put_template(&template("t", "me", 1), &[a], b"state").await.unwrap();
    catalog.put_sandbox(sandbox(&all[..2])).await.unwrap();
    assert_eq!(catalog.unused(&all).await.unwrap(), [c]);

    let merged = [a, c];
    catalog.put_sandbox(sandbox(&merged)).await.unwrap();
    let rows = catalog.template::<String>("me", "name-t", None).await.unwrap();
    assert_eq!((rows[0].0.usage.spawn_count, &rows[0].1[..]), (1, &b"state"[..]));
    catalog.remove_template("t", None).await.unwrap();
    assert_eq!(catalog.unused(&all).await.unwrap(), [b]);

    catalog.remove_sandbox("s").await.unwrap();
    assert_eq!(catalog.unused(&all).await.unwrap(), all);
}

#[tokio::test]
async fn templates_are_paged_newest_first_and_kept_to_their_owner() {
    let dir = tempfile::tempdir().unwrap();
    let catalog = Catalog::open(&dir.path().join("catalog.db")).await.unwrap();
    for (id, owner, at) in [("a", "me", 1), ("b", "me", 2), ("c", "me", 2), ("d", "you", 3)] {
        catalog.put_template(&template(id, owner, at), &[], &[]).await.unwrap();
    }
    let (mut seen, mut filter) = (Vec::new(), Filter { limit: 1, ..Filter::default() });
    while let Some(row) = catalog.templates::<String>("me", &filter).await.unwrap().pop() {
        filter.after = Some(row.cursor());
        seen.push(row.record);
    }
    assert_eq!(seen, ["c", "b", "a"]);
    assert!(catalog.template::<String>("me", "d", None).await.unwrap().is_empty());
}

#[tokio::test]
async fn a_start_sees_every_change_of_its_template() {
    let dir = tempfile::tempdir().unwrap();
    let catalog = Catalog::open(&dir.path().join("catalog.db")).await.unwrap();
    let row = template("a", "me", 1);
    let state = async |owner| {
        let found = catalog.template_to_start::<String>(owner, "a", &row.key.tag).await;
        found.unwrap().map(|(_, state)| state)
    };
    assert_eq!(state("me").await, None);
    for saved in [vec![1], vec![2]] {
        catalog.put_template(&row, &[], &saved).await.unwrap();
        assert_eq!([state("me").await, state("you").await], [Some(saved), None]);
    }
    catalog.remove_template("a", None).await.unwrap();
    assert_eq!(state("me").await, None);
}

#[tokio::test]
async fn a_replay_sees_every_change_of_its_recording() {
    let dir = tempfile::tempdir().unwrap();
    let catalog = Catalog::open(&dir.path().join("catalog.db")).await.unwrap();
    let seen = async |owner| {
        let head = catalog.recording::<u32>((owner, "a")).await.unwrap();
        (head, catalog.recorded((owner, "a"), "key").await.unwrap())
    };
    assert_eq!(seen("me").await, (None, None));
    for (old, new) in [(None, 1), (Some("1"), 2)] {
        catalog.put_recording(("me", "a"), &new).await.unwrap();
        assert!(catalog.swap_recorded(("me", "a"), "key", &[], (old, &new)).await.unwrap());
        let expected = [(Some(new), Some(new.to_string())), (None, None)];
        assert_eq!([seen("me").await, seen("you").await], expected);
    }
    catalog.remove_recording(("me", "a")).await.unwrap();
    assert_eq!(seen("me").await, (None, None));
}

#[tokio::test]
async fn a_catalog_of_a_later_or_an_unreleased_format_is_refused() {
    use sqlx::Connection;
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("catalog.db");
    let url = format!("sqlite://{}?mode=rwc", path.display());
    let mut db = sqlx::SqliteConnection::connect(&url).await.unwrap();
    for (version, cause) in [
        (1, "format 1, from before the first release"),
        (2, "format 2, from before the first release"),
        (999, "format 999, which is newer"),
    ] {
        let stamp = sqlx::AssertSqlSafe(format!("PRAGMA user_version = {version}"));
        sqlx::raw_sql(stamp).execute(&mut db).await.unwrap();
        let error = Catalog::open(&path).await.err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn a_catalog_of_version_3_gains_notices_and_requests_which_expire() {
    use sqlx::Connection;
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("catalog.db");
    let url = format!("sqlite://{}?mode=rwc", path.display());
    let mut db = sqlx::SqliteConnection::connect(&url).await.unwrap();
    let old = concat!(
        include_str!("../migrations/3.sql"),
        "INSERT INTO settings VALUES ('kept', 'yes'); PRAGMA user_version = 3"
    );
    sqlx::raw_sql(old).execute(&mut db).await.unwrap();
    db.close().await.unwrap();
    let catalog = Catalog::open(&path).await.unwrap();
    assert_eq!(catalog.setting("kept").await.unwrap().as_deref(), Some("yes"));

    let rows = ["z", "a", "m"].map(|id| {
        let [hook, id, node, sandbox, body] =
            ["h", id, "", "s", r#"{"a":"\u0000"}"#].map(Into::into);
        coppice_catalog::NoticeRow { hook, id, node, sandbox, body }
    });
    catalog.add_notices(&rows[..2]).await.unwrap();
    catalog.add_notices(&rows).await.unwrap();
    assert!(catalog.add_request("me", "key", "digest").await.unwrap());
    let mut db = sqlx::SqliteConnection::connect(&url).await.unwrap();
    let age = "UPDATE notices SET at = at - 4 * 86400; UPDATE requests SET at = at - 13 * 3600";
    for is_kept in [true, false] {
        sqlx::raw_sql(age).execute(&mut db).await.unwrap();
        catalog.expire_histories(0).await.unwrap();
        assert_eq!(catalog.notices("h", 9).await.unwrap(), if is_kept { &rows[..] } else { &[] });
        assert_eq!(catalog.request("me", "key").await.unwrap().is_some(), is_kept);
    }
}
