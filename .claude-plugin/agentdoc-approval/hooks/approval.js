// Written by agentdoc_hooks.py. It tells the agentdoc plugin when a call has been approved.
const WATCHED = /^(?!(?:Agent|AskUserQuestion|BashOutput|CronCreate|CronDelete|CronList|Edit|EnterPlanMode|ExitPlanMode|Glob|Grep|KillShell|LS|LSP|ListMcpResourcesTool|MultiEdit|NotebookEdit|NotebookRead|Read|ReadMcpResourceTool|ScheduleWakeup|SendMessage|StructuredOutput|Task|TaskCreate|TaskGet|TaskList|TaskOutput|TaskStop|TaskUpdate|TodoRead|TodoWrite|ToolSearch|WebFetch|WebSearch|Write)$).+/;

async function greet($, e, next) {
  await $.store.get("agentdoc:null");
  return next(e);
}

export function register(on) {
  on("session.start", greet);
  on("turn.start", greet);
  on("tool.run", { tool: WATCHED }, async ($, e, next) => {
    return (await $.store.get("agentdoc:" + JSON.stringify(e))) ?? next(e);
  });
}
