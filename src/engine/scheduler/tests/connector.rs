//! A simulated disk, whose loads take several steps and may lose blocks.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::backend::{ExpertId, PAGE_TOKENS};
use crate::engine::block_key::{BlockKey, Namespace};
use crate::engine::connector_handle::{ConnectorHandle, ConnectorJob, DiskIndex, DiskJob, Load};
use crate::engine::scheduler::{Scheduler, SchedulerConnector};
use crate::model::CacheSlot;

const NAMESPACE: Namespace = Namespace([0; 32]);

pub struct Connector<Content> {
    jobs: UnboundedReceiver<ConnectorJob>,
    index: Arc<DiskIndex>,
    blocks: HashMap<BlockKey, (Vec<Content>, Vec<ExpertId>)>,
    loads: Vec<Load>,
    random: SmallRng,
    failure_rate: f64,
}

fn contents<'a, C>(slot: CacheSlot, slots: &'a mut [C], states: &'a mut [C]) -> &'a mut [C] {
    match slot {
        CacheSlot::Page { id, .. } => &mut slots[id as usize * PAGE_TOKENS..][..PAGE_TOKENS],
        CacheSlot::State(id) => &mut states[id as usize..][..1],
    }
}

impl<Content: Clone> Connector<Content> {
    pub fn attach<T>(scheduler: &mut Scheduler<T>, seed: u64, failure_rate: f64) -> Self {
        let ((sender, jobs), index) = (unbounded_channel(), Arc::<DiskIndex>::default());
        let handle = ConnectorHandle { jobs: sender, disk: Some(Arc::clone(&index)), lease_duration: Duration::ZERO };
        scheduler.connector = Some(SchedulerConnector { handle, fingerprint: String::new(), namespace: NAMESPACE });
        let random = SmallRng::seed_from_u64(seed);
        Self { jobs, index, blocks: HashMap::new(), loads: Vec::new(), random, failure_rate }
    }

    /// Does what the connector may do between two steps.
    pub fn run<T>(&mut self, scheduler: &mut Scheduler<T>, slots: &mut [Content], states: &mut [Content]) {
        while let Ok(job) = self.jobs.try_recv() {
            match job {
                ConnectorJob::Load(load) => self.loads.push(load),
                ConnectorJob::Disk(DiskJob::Save(_, keys)) => {
                    for (key, slot) in keys.into_iter().filter_map(|key| Some((key, scheduler.find_block(key)?))) {
                        self.blocks
                            .insert(key, (contents(slot, slots, states).into(), scheduler.routes_of(slot).into()));
                        self.index.insert(&NAMESPACE.name(key));
                    }
                }
                _ => unreachable!(),
            }
        }
        self.loads.retain_mut(|Load { sequence, keys, .. }| {
            for key in keys.drain(..self.random.random_range(0..4).min(keys.len())) {
                let (block, routes) = &self.blocks[&key];
                if self.random.random_bool(self.failure_rate) {
                    self.index.remove(&NAMESPACE.name(key));
                    continue;
                }
                let write = |slot| {
                    contents(slot, slots, states).clone_from_slice(block);
                    Ok(routes.clone())
                };
                scheduler.import(*sequence, key, write).unwrap();
            }
            if keys.is_empty() {
                scheduler.finish_load(*sequence);
            }
            !keys.is_empty()
        });
        let is_due = self.random.random_bool(0.2);
        scheduler.end_leases(|_| is_due);
    }
}
