//! The policy on readings that a node recorded, on any readings, and in a simulation.

use proptest::prelude::*;

use super::*;

const RULES: Rules =
    Rules { reclaim: true, hibernate: Hibernate::Pressure, hibernate_after_seconds: 5 };

/// What must hold of every plan.
fn check(rules: &Rules, reading: &Reading) -> Plan {
    let (plan, unit) = (decide(rules, reading), reading.unit_mib());
    let mut seen = std::collections::HashSet::new();
    for &(index, step) in &plan.steps {
        let (guest, idle_ms) =
            (&reading.guests[index], u64::from(rules.hibernate_after_seconds) * 1000);
        let is_fair = match step {
            Step::Trim => rules.reclaim && guest.quiet_ms > 0,
            Step::PageOut => {
                rules.reclaim && guest.quiet_ms > 0 && plan.pressure >= Pressure::Reclaim
            }
            Step::Balloon => {
                guest.done == Some(Step::PageOut) && plan.pressure >= Pressure::Balloon
            }
            Step::Hibernate => {
                let is_wanted = rules.hibernate == Hibernate::Always
                    || rules.hibernate == Hibernate::Pressure
                        && plan.pressure >= Pressure::Hibernate;
                is_wanted && guest.quiet_ms >= idle_ms.max(1) && guest.unused_ms >= idle_ms
            }
            Step::Stall | Step::Spill => reading.available_mib < unit,
        };
        assert!(is_fair && seen.insert(index), "{step:?} of {guest:?} in {reading:?}");
        assert!(guest.under_way.is_none_or(|other| other < step && step >= Step::Stall));
    }
    let promised =
        u64::from(plan.starts) * u64::from(plan.cost_mib) + u64::from(reading.reserved_mib);
    let is_covered = promised + 2 * u64::from(unit) <= reading.available_mib.into();
    assert!(plan.starts == 0 || is_covered || (plan.starts == 1 && reading.guests.is_empty()));
    plan
}

/// Part of what a node logged during `make soak`.
#[test]
fn recorded_readings_get_fair_plans_and_every_gentle_step() {
    let lines = include_str!("soak.jsonl").lines();
    let plans: Vec<_> =
        lines.map(|line| check(&RULES, &serde_json::from_str(line).unwrap())).collect();
    for step in [Step::PageOut, Step::Balloon, Step::Hibernate] {
        assert!(plans.iter().flat_map(|plan| &plan.steps).any(|it| it.1 == step), "{step:?}");
    }
    assert!(plans.iter().any(|plan| plan.starts == 0) && plans.iter().any(|plan| plan.starts > 0));
}

#[test]
fn each_mark_adds_a_step() {
    let idle = Guest { private_mib: 100, quiet_ms: 9000, unused_ms: 9000, ..Guest::default() };
    let agent = Guest { unused_ms: 0, floor_mib: 100, done: Some(Step::PageOut), ..idle };
    let busy = Guest { private_mib: 900, ..Guest::default() };
    let at = |available_mib| {
        let (guests, reports_free_pages) = (vec![idle, agent, busy], true);
        let reading = Reading {
            total_mib: 20_000,
            available_mib,
            reports_free_pages,
            guests,
            ..Reading::default()
        };
        let mut plan = check(&RULES, &reading);
        plan.steps.sort();
        (plan.steps, plan.starts > 0)
    };
    use Step::*;
    assert_eq!(at(9000), (vec![(0, Trim)], true));
    assert_eq!(at(4500), (vec![(0, PageOut)], true));
    assert_eq!(at(3500), (vec![(0, PageOut), (1, Balloon)], true));
    assert_eq!(at(2500), (vec![(0, Hibernate), (1, Balloon)], true));
    assert_eq!(at(1500), (vec![(0, Hibernate), (1, Balloon)], false));
    assert_eq!(at(500), (vec![(0, Spill), (1, Spill), (2, Spill)], false));
}

fn any_guest() -> impl Strategy<Value = Guest> {
    use Step::*;
    let step = |steps: &'static [Step]| prop::option::of(prop::sample::select(steps));
    let (ms, since) = (|| prop_oneof![Just(0), 0..60_000u64], || prop::option::of(0..60_000u64));
    let steps = (step(&[Trim, PageOut, Balloon]), step(&[Trim, Balloon, Hibernate, Stall, Spill]));
    (0..4000u32, 0..4000u32, ms(), ms(), steps, [since(), since(), since()]).prop_map(
        |(private_mib, floor_mib, quiet_ms, unused_ms, (done, under_way), since)| Guest {
            private_mib,
            peak_mib: private_mib.max(floor_mib),
            since_failed_spill_ms: since[0],
            floor_mib,
            quiet_ms,
            unused_ms,
            done,
            under_way,
            since_step_ms: since[0],
            since_refusal_ms: since[1],
            since_kept_awake_ms: since[2],
        },
    )
}

/// A simulated guest, which takes `rate` MiB a tick up to `need`, and then idles or spins.
#[derive(Clone, Copy, Debug)]
struct Load {
    need: u32,
    rate: u32,
    cooperates: bool,
}

/// Returns how many sandboxes got all the memory that they need. A step takes three ticks.
fn simulate(total_mib: u32, mut waiting: Vec<Load>) -> usize {
    let (mut running, mut done) = (Vec::<(Load, Guest, u32)>::new(), 0);
    for _ in 0..20_000 {
        let used: u32 = running.iter().map(|(_, guest, _)| guest.private_mib).sum();
        let available_mib = total_mib.checked_sub(used).expect("the OOM killer has fired");
        let guests = running.iter().map(|&(_, guest, _)| guest).collect();
        let count = u32::try_from(waiting.len()).unwrap();
        let reading =
            Reading { total_mib, available_mib, waiting: count, guests, ..Reading::default() };
        let plan = check(&RULES, &reading);
        for (index, step) in plan.steps {
            (running[index].1.under_way, running[index].2) = (Some(step), 3);
        }
        if plan.starts > 0 {
            running.extend(waiting.pop().map(|load| (load, Guest::default(), 0)));
        }
        running.retain_mut(|(load, guest, ticks)| {
            *ticks = ticks.saturating_sub(1);
            let is_stopped = guest.under_way >= Some(Step::Hibernate);
            match guest.under_way.take_if(|_| *ticks == 0) {
                Some(Step::Hibernate) => return false,
                Some(Step::Spill) => guest.private_mib = 0,
                Some(Step::Stall) | None => {}
                Some(step) => (guest.private_mib, guest.done) = (guest.private_mib / 2, Some(step)),
            }
            let taken = if is_stopped { 0 } else { load.rate.min(load.need) };
            (guest.private_mib, load.need) = (guest.private_mib + taken, load.need - taken);
            done += usize::from(taken > 0 && load.need == 0);
            if load.need == 0 && load.cooperates {
                (guest.quiet_ms, guest.unused_ms) = (guest.quiet_ms + 100, guest.unused_ms + 100);
            }
            // Every episode ends some time.
            guest.since_kept_awake_ms = Some(guest.since_kept_awake_ms.map_or(0, |ms| ms + 100));
            load.need > 0 || guest.since_kept_awake_ms < Some(60_000)
        });
        if waiting.is_empty() && running.is_empty() {
            break;
        }
    }
    done
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_reading_gets_a_fair_plan(
        (total_mib, percent) in (1..2_000_000u32, 0..40u32),
        (reserved_mib, waiting, thrashing_percent) in (0..2000u32, 0..50u32, 0..20u32),
        (reclaim, reports_free_pages, hibernate_after_seconds) in (any::<bool>(), any::<bool>(), 0..40u32),
        hibernate in prop::sample::select(&[Hibernate::Never, Hibernate::Pressure, Hibernate::Always][..]),
        guests in prop::collection::vec(any_guest(), 0..30),
    ) {
        let available_mib = total_mib / 100 * percent;
        let reading = Reading {
cores: 2,
            total_mib, available_mib, reserved_mib, waiting, thrashing_percent, reports_free_pages, guests,
            overhead_mib: 2, since_brake_ms: None,
        };
        check(&Rules { reclaim, hibernate, hibernate_after_seconds }, &reading);
    }

    /// Up to five times the memory is asked for, and all guests together take under a unit a tick.
    #[test]
    fn in_a_simulation_memory_never_runs_out_and_every_sandbox_is_served(
        loads in prop::collection::vec((1..1000u32, 1..10u32, any::<bool>()), 1..40),
    ) {
        let loads = loads.into_iter().map(|(need, rate, cooperates)| Load { need, rate, cooperates });
        let loads: Vec<_> = loads.collect();
        prop_assert_eq!(simulate(8000, loads.clone()), loads.len());
    }
}

#[test]
fn on_a_large_host_the_brake_has_a_fifth_of_a_second() {
    let host = |cores, gib: u32| Reading { cores, total_mib: gib << 10, ..Reading::default() };
    for (cores, gib) in [(16, 64), (96, 384), (192, 1536)] {
        // Each core's guests may fill 1 GiB a second.
        assert!(host(cores, gib).unit_mib() >= cores * 1024 / 5, "{cores} cores");
    }
    assert_eq!(host(8, 512).unit_mib(), 4096);
}
