// The shapes of the API's answers, for the type checker. The browser never loads this file.

/**
 * An entry of `GET /overview`.
 * @typedef {{sandboxID: string, owner: string, template: string, parentSandboxID?: string,
 *   nodeID?: string, state: string, startedAt: string, memoryMB: number,
 *   metadata: Record<string, string>}} Live
 */

/**
 * An entry of `GET /records`.
 * @typedef {{sandboxID: string, templateID: string, alias: string | null,
 *   parentSandboxID: string | null, parentTurn: number | null, ancestors: string[],
 *   metadata: Record<string, string>, startedAt: string, endedAt: string | null,
 *   endReason: string | null, endDetail: string | null, fault: string | null,
 *   faultEvidence: string | null, reward: number | null}} Summary
 */

/**
 * @typedef {{command: string, user: string, startedAt: string, durationMs: number | null,
 *   exitCode: number | null, status: string | null, timedOut: boolean, turn: number | null,
 *   output: {stdout: string, stderr: string, omittedBytes: number} | null}} Command
 */

/**
 * `GET /sandboxes/{id}/record`.
 * @typedef {Summary & {commands: Command[], oomKills: number, diskFull: boolean,
 *   hostDiskFull: boolean, refused: Record<string, number>, stalledMs: number,
 *   unresponsive: boolean, truncated: boolean, requests: Requested[]}} Report
 */

/**
 * @typedef {{at: string, method: string, url: string, status: number | null, bytes: number,
 *   outcome: string, reason?: string}} Requested
 */

/** @typedef {{message: string, level: string, fields: {type: string}}} LogEntry */

/** @typedef {{turn: number, storedBytes: number, expiresAt: string | null}} Turn */

/**
 * @typedef {{value: string, sandboxes: number, endReasons: Record<string, number>,
 *   faults: Record<string, number>, rewarded: number, meanReward: number | null,
 *   lastStartedAt: string}} Run
 */

/**
 * What a list shows of a sandbox, from either kind of entry.
 * @typedef {Partial<Summary> & {sandboxID: string, state: string, owner?: string}} Row
 */

export {};
