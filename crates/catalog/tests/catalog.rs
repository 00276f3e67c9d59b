//! The catalog on a real SQLite file.
#![cfg(test)]

use coppice_catalog::{Catalog, Error, Filter, SandboxRow, TemplateKey, TemplateRow, Usage};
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
async fn a_catalog_from_a_later_release_is_refused() {
    use sqlx::Connection;
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("catalog.db");
    let url = format!("sqlite://{}?mode=rwc", path.display());
    let mut db = sqlx::SqliteConnection::connect(&url).await.unwrap();
    sqlx::raw_sql("PRAGMA user_version = 999").execute(&mut db).await.unwrap();
    db.close().await.unwrap();
    assert!(matches!(Catalog::open(&path).await, Err(Error::TooNew(999))));
}
